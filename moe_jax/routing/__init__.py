"""Which experts each token goes to, and how evenly they are used."""
