"""The ops in plain torch, for CPUs and every other device."""
