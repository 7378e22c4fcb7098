"""Our entry among a bucket's notifications. CloudFormation cannot add one to a bucket that it did not make."""

from typing import Any

from botocore.exceptions import ClientError

from lambdaml.stores import aws


def set_notification(
    bucket: str, stack: str, function_arn: str | None, prefix: str = "", *, apply: bool = True
) -> bool:
    """Send the bucket's uploads to the function, or with None stop doing so. Returns whether that is a change."""
    client, our_id = aws.client("s3", attempts=5), f"lambdaml-{stack}"
    try:
        configuration = client.get_bucket_notification_configuration(Bucket=bucket)
    except ClientError as error:
        if function_arn is None and aws.error_code(error) == "NoSuchBucket":
            return False
        raise
    del configuration["ResponseMetadata"]
    entries: list[dict[str, Any]] = configuration.get("LambdaFunctionConfigurations", [])
    current = [
        (
            entry["LambdaFunctionArn"],
            "".join(r["Value"] for r in entry.get("Filter", {}).get("Key", {}).get("FilterRules", ())),
        )
        for entry in entries
        if entry.get("Id") == our_id
    ]
    if current == ([(function_arn, prefix)] if function_arn else []):
        return False
    entries = [entry for entry in entries if entry.get("Id") != our_id]
    if function_arn:
        entries.append({"Id": our_id, "LambdaFunctionArn": function_arn, "Events": ["s3:ObjectCreated:*"]})
        if prefix:
            entries[-1]["Filter"] = {"Key": {"FilterRules": [{"Name": "prefix", "Value": prefix}]}}
    if apply:
        configuration["LambdaFunctionConfigurations"] = entries
        client.put_bucket_notification_configuration(Bucket=bucket, NotificationConfiguration=configuration)
    return True
