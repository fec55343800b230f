from collections import Counter

import pytest

from hostprep.bench.pairs import rounds_for


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 7, 8, 33, 1000])
def test_a_few_rounds_give_every_node_several_partners(count):
    rounds = rounds_for([str(index) for index in range(count)])
    assert len(rounds) <= 4
    assert all(len({name for pair in pairs for name in pair}) == 2 * len(pairs) for pairs in rounds)
    partners = Counter(name for pairs in rounds for pair in pairs for name in pair)
    assert (len(partners), min(partners.values()) >= min(3, count - 1)) == (count, True)
