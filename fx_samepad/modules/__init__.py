"""Which modules to convert and what each becomes, with no trace of the whole model."""
