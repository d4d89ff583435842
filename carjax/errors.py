"""The one exception that reaches users without a traceback."""


class CarjaxError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""
