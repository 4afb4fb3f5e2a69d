# TEMPORARY: delete this folder once nothing imports it.
