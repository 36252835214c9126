"""Op registration, kernel selection, compilation and launch."""
