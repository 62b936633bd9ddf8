"""What every room needs and none owns: files, arrays, checks, progress."""
