"""The immutable values that the other layers share."""
