import pytest

from changes.client import exact_json

EDGES = [2**63, 10**19, 2**64, 10**5000]


@pytest.mark.parametrize("sign", [1, -1])
def test_whole_numbers_on_each_side_of_a_limit_stay_exact(sign):
    for number in (sign * edge + step for edge in EDGES for step in (-1, 0, 1)):
        [found] = exact_json.loads(exact_json.dumps([number]))
        assert (type(found), found == number) == (int, True)


def test_text_beside_a_long_number_is_kept():
    value = {"number": 2**70, "texts": ['é😀\n"', "\ud800"]}
    assert exact_json.loads(exact_json.dumps(value)) == value
