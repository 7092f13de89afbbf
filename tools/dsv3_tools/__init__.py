"""The commands that need no ranks, one file each: parse, call the library, print."""
