"""Finding each convolution or pool with its pads and crops. Start at `find`.

Before the search:    tidy, with cats and borders, which write a `cat` as a pad
Parts of a site:      tables (pads), crops, chomps
Pads with no site:    leftovers
"""
