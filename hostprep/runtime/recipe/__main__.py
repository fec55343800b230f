"""What each rank of a recipe job runs, with the file of its settings as the one argument."""

import importlib.util
import sys
from pathlib import Path

from hostprep.errors import RefusalError
from hostprep.protocol.recipe_settings import RecipeSettings, packages_for
from hostprep.runtime.adapters.compatibility import warn_if_untested
from hostprep.runtime.reporter import this_rank


def main() -> None:
    settings = RecipeSettings.read(Path(sys.argv[1]))
    needed = packages_for(settings.method, settings.report_to, settings.trainer)
    try:
        if lacking := [name for name in needed if importlib.util.find_spec(name) is None]:
            raise RefusalError(f"the recipe needs {', '.join(lacking)}: install that for {sys.executable}")
        warn_if_untested(*needed, for_recipe=True)
        from hostprep.runtime.recipe.fine_tuning import fine_tune

        fine_tune(settings)
    except RefusalError as refusal:
        this_rank().refuse(refusal)


if __name__ == "__main__":
    main()
