"""Records, their history, the table, the gate and the site. Nothing here imports torch."""
