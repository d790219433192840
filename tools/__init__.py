"""Programs for working on omnitriton. They are not part of the package."""
