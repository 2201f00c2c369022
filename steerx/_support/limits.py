"""The largest inputs that are accepted. Past these, a job would run away or slowly exhaust memory."""

MAX_CHARACTERS = 4_000_000  # in one text: about a million tokens
MAX_BATCH_SIZE = 8192
MAX_TEXTS = 2_000_000  # prompts times samples, all of whose ids are held
MAX_NEW_TOKENS = 1_000_000
MAX_STRENGTHS = 1000
MAX_SCORED_TEXTS = 8192  # candidates of one row in one step, each of which becomes a whole text
MAX_PROBE_WIDTH = 32_768  # a covariance of this width takes 8.6 GB, and a fit holds several


def check_limit(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{what} must be at most {limit:,}, got {size:,}")


def check_length(name: str, text: str) -> None:
    check_limit(f"the number of characters in {name}", len(text), MAX_CHARACTERS)
