"""The one exception that a command turns into a short message and exit status 2."""

# Names a file. A run that refuses its selection of cases writes the reason there, for its parent.
REFUSAL_FILE = "AMPSUITE_REFUSAL_FILE"


class UserError(Exception):
    """Bad input or a broken environment. The message names the cause."""
