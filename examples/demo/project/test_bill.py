import unittest

from bill import split


class Split(unittest.TestCase):
    def test_an_even_bill_splits_evenly(self):
        self.assertEqual(split(900, 3), [300, 300, 300])

    def test_shares_are_whole_cents(self):
        self.assertEqual({type(share) for share in split(1000, 3)}, {int})

    def test_nobody_pays_two_cents_more_than_another(self):
        self.assertLessEqual(max(split(1003, 4)) - min(split(1003, 4)), 1)

    def test_no_cent_is_lost(self):
        self.assertEqual(sum(split(1003, 4)), 1003)

    def test_the_first_seats_pay_the_odd_cents(self):
        self.assertEqual(split(1002, 4), [251, 251, 250, 250])
