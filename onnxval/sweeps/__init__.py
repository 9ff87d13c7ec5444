"""Running operators' edge cases across providers, and the policies by which tests judge outputs."""
