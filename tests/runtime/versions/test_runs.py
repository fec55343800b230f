"""The tests of runs, stages and the order of data, on each set of versions."""

import pytest

from tests.runtime.adapters.test_batch_search import *  # noqa: F403
from tests.runtime.adapters.test_data_order import *  # noqa: F403
from tests.runtime.run.test_identity import *  # noqa: F403
from tests.runtime.run.test_stages import *  # noqa: F403
from tests.runtime.test_finished import *  # noqa: F403

pytestmark = [pytest.mark.training, pytest.mark.full]

# It passes an argument that from_pretrained() lacks before 4.56.
del test_a_models_configuration_counts_and_its_precision_does_not  # noqa: F821
# Before 4.52 Trainer leaves out the rows that do not fill the last step. test_trainer.py allows for that.
del test_another_batch_skips_and_repeats_no_row  # noqa: F821
