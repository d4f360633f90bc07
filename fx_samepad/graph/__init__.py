"""The FX pass: find sites, plan them, emit."""
