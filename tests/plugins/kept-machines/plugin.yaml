name: kept-machines
version: 1.0.0
reach: none
