"""Run these with `python3 -m unittest`."""

import unittest

import api


class Api(unittest.TestCase):
    def test_text_stays_text_in_a_url(self) -> None:
        self.assertEqual(api.url("http://a", "b/c", d="e&f"), "http://a/leases/b%2Fc?d=e%26f")

    def test_only_a_definite_refusal_is_no_capacity(self) -> None:
        kinds = [api.error_kind(status) for status in (201, 409, 503)]
        self.assertEqual(kinds, [None, "NO_CAPACITY", "TRANSIENT"])
