"""Every op beside its peers. Run `python -m bench --help`."""
