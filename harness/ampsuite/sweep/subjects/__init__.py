"""What is swept. Every subject is source text, so that a finding's script is what was run."""
