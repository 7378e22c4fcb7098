"""What each text column becomes, unless --feature says so."""

from collections.abc import Mapping

from lambdaml.data.source import Columns
from lambdaml.errors import InputError
from lambdaml.features import vocabulary
from lambdaml.features.batch import warn_of_no_dates
from lambdaml.features.dates import Date, DateFindings
from lambdaml.features.profile import Profile

_LEAST_SHARE_OF_DATES = 0.95
_WORDS_OF_A_SENTENCE = 3
_MANY_SENTENCES = 200
_ESTIMATE_MARGIN = 0.1  # over four standard errors of a profile's number of values


def may_be_dates(profile: Profile) -> bool:
    """Whether it is worth reading all its cells as dates."""
    return profile.share_of_dates >= 0.5


def is_sentences(profile: Profile) -> bool:
    """A few phrases that recur, such as "Bank transfer (automatic)", are categories."""
    is_varied = profile.distinct >= _MANY_SENTENCES or 2 * profile.distinct > profile.cells > 1
    return profile.mean_words >= _WORDS_OF_A_SENTENCE and is_varied and not may_be_dates(profile)


def choose_date(columns: Columns, place: int, found: DateFindings) -> tuple[Date | None, list[str]]:
    """The column's transform, or None if it is not unmistakably dates; and warnings."""
    column = columns.features[place]
    name = columns.name(place) if columns.header else column  # as --feature takes it
    is_asked, given = column in columns.kinds, columns.kinds.get(column, "").partition(":")[2]
    least_share = 0.5 if is_asked else _LEAST_SHARE_OF_DATES
    if not found.dates or found.dates < least_share * (found.dates + found.no_dates.count):
        if not is_asked:
            return None, []
        what = f"most cells, such as {found.no_dates.example}, are not dates" if found.no_dates.count else "it is empty"
        raise InputError(f"--feature {name}=date: {what}. Write dates like 2025-01-31 or 2025-01-31 09:30.")
    orders, example = found.possible_orders(), found.needing_order.example
    if given and given not in orders:
        raise InputError(
            f"Some dates of {columns.title(column)} cannot be read in the order {given}. "
            "Give their order to --feature, or write them like 2025-01-31."
        )
    if not given and found.needing_order.count and len(orders) != 1:
        if orders:
            problem = f"Dates such as {example} could be in the order {' or '.join(orders)}."
            remedy = f"Say which, as in --feature {name}=date:{orders[0]}."
        else:
            problem = f"Some dates of {columns.title(column)} have the day first, and others the month."
            remedy = "Write them all like 2025-01-31."
        if is_asked:
            raise InputError(f"{problem} {remedy}")
        return None, [f"{problem} So they are not read as dates. {remedy}"]
    order = given or (orders[0] if found.needing_order.count else None)
    warning = warn_of_no_dates(found.no_dates.count, found.no_dates.example)
    return found.to_transform(place, order, is_asked=is_asked), [warning] if found.no_dates.count else []


def choose_hashed(name: str, columns: Columns, profiles: Mapping[int, Profile], share: float) -> list[int]:
    """Which of these columns to hash, so that the categories of the others stay within the limits.

    If they do not all fit, each gets an equal part of the room that the columns asked to be categories leave.
    ``share`` is that of the rows which the profiles have seen.
    """
    needs = {
        place: vocabulary.share_of_limits(count := profile.distinct_in_all(share), count * profile.mean_bytes)
        for place, profile in profiles.items()
    }
    asked = {place: need for place, need in needs.items() if columns.features[place] in columns.kinds}
    if sum(asked.values()) > 1 + _ESTIMATE_MARGIN:
        raise vocabulary.too_many(name, columns, max(asked, key=asked.__getitem__))
    if sum(needs.values()) <= 1 - _ESTIMATE_MARGIN:
        return []
    free = [place for place in needs if place not in asked]
    return [place for place in free if needs[place] * len(free) > 1 - _ESTIMATE_MARGIN - sum(asked.values())]
