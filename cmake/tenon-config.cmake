# find_package(tenon) gives the targets tenon::tenon, which is the shared library, and tenon::tenon_static.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/tenon-targets.cmake")
