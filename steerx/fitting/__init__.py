"""Controls with nothing to choose: trained from an instruction, or picked from examples."""
