"""The two kinds of error that are somebody's to fix, and so are shown without a traceback."""

UNANSWERED = "the stages did not answer"  # begins the one bad status that load alone can cause
NO_IMAGE_MODEL = "this server has no image or video model: give one to omnitriton serve or build"
ONLY_AN_IMAGE_MODEL = "this server has only an image model: serve a chat or speech model beside it"


def serves(fronts: list[str]) -> str:
    """The end of a refusal of some other task."""
    return f": it serves {', '.join(fronts)}"


class RequestError(ValueError):
    """The caller's mistake. It fails that request alone, and its text starts with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")


class SetupError(RuntimeError):
    """The operator's to fix: a setting, a checkpoint or the machine keeps the server from starting."""
