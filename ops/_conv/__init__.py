"""Convolutions. `api` is the way in; `cpu`, `gpu` and `tpu` compute them."""
