"""The boundary with the outside: tensors, streams, the compiler and the driver."""
