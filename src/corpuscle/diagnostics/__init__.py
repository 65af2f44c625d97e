"""The checks of `corpuscle doctor`."""
