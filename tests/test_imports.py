from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("lightning_dp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["lightning_dp.files"]
    TopologicalSorter(imports).prepare()  # Its `CycleError` lists the modules of a cycle.
