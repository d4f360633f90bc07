"""Running a `forward` on symbolic sizes, to get its graphs and all that they rest on."""
