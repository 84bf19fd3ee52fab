"""Turn the files and flags of `ConfigCLI` into a resolved config that jsonargparse has validated."""
