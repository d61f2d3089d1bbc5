# The protocol as last released, written by `make proto-baseline`. `make check` compares with it.
version: v2
