"""The one exception type for mistakes that a user can mend."""


class ToolkitError(Exception):
    """Something was refused. The message names the cause and the way out."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
