"""The subcommands of `schur-profile`."""
