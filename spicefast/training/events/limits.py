"""The size limit of the models that read event columns."""

MAX_EVENT_OUTPUTS = 2048
"""With more outputs, the event network would spend nearly all its time on the output layer."""
