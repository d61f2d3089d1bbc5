import graphlib

import grimp

PACKAGES = ("adapters", "cli", "core", "driver", "engine", "service")


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph(*(f"motorpool.{name}" for name in PACKAGES), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 200
