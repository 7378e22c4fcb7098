"""Building the zip; deploying, checking and removing the stack."""

DEFAULT_STACK = "lambdaml"
