"""Errors whose message is meant for the user. The command prints them without a traceback and exits with 2."""


class OnnxvalError(Exception):
    """Something could not run. The message names the cause and, where there is one, the remedy."""


class InputError(OnnxvalError):
    """A model, input, option or user file cannot be used."""


class ProviderError(OnnxvalError):
    """A provider refused the model, crashed, hung or ran out of memory.

    `kind` is one of `unavailable`, `unsupported`, `error`, `crash`, `timeout` and `memory`.
    """

    def __init__(self, message: str, kind: str = "error", node: str | None = None, provider: str | None = None):
        super().__init__(message)
        self.kind = kind
        self.node = node
        self.provider = provider
