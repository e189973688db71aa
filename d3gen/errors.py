"""Failures that the command line reports as one message, with no traceback."""


class D3genError(Exception):
    exit_status = 1


class InputError(D3genError, ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the fix."""

    exit_status = 2


class RequestTooLong(InputError):
    """A request needs more KV cache slots than the engine has. Other requests can still be decoded."""


class Stopped(D3genError):
    """The run stopped early for a reason that restarting at once would not cure; it can be resumed."""

    exit_status = 3
