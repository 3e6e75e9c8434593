"""Takes many subjects through several modes, and compares each with its twin.

This module and `launch` import no torch: the work is done in child processes.
"""
