"""The measurements, as functions of tensors and plain modules."""
