"""The exceptions that more than one package knows."""

# Names a file. A run that refuses its selection of cases writes the reason there, for its parent.
REFUSAL_FILE = "AMPSUITE_REFUSAL_FILE"


class UserError(Exception):
    """Bad input or a broken environment. A command prints the message, and exits 2."""


class NotEmulatedError(RuntimeError):
    def __str__(self) -> str:
        return f"{self.args[0]} cannot be emulated: it needs a real GPU"
