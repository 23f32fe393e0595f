name: kept-managed
version: 1.0.0
