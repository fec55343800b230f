"""Takes plain Ubuntu GPU machines to a training run that keeps going."""

__version__ = "0.1.0"
