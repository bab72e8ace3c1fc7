# The library's two clients, the command and the Python package. Both link it statically, so that each is one
# self-contained file.

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(tenon_command ${command_sources})
set_target_properties(tenon_command PROPERTIES OUTPUT_NAME tenon)
target_link_libraries(tenon_command PRIVATE tenon_static m)

if(TENON_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  set(package_folder ${PROJECT_BINARY_DIR}/python/tenon)

  file(GLOB extension_sources CONFIGURE_DEPENDS python/extension/*.c)
  add_library(tenon_python MODULE ${extension_sources})
  target_link_libraries(tenon_python PRIVATE tenon_static Python::Module)
  # Exporting only the module's entry point keeps it apart from any other copy of Tenon in the process.
  target_link_options(tenon_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
  set_target_properties(tenon_python PROPERTIES OUTPUT_NAME _core PREFIX "" SUFFIX .abi3.so
                                                LIBRARY_OUTPUT_DIRECTORY ${package_folder})

  # Links to the sources complete the package, so PYTHONPATH=<build>/python imports it with no install.
  file(MAKE_DIRECTORY ${package_folder})
  file(GLOB package_files CONFIGURE_DEPENDS python/tenon/*.py python/tenon/*.pyi python/tenon/*.typed)
  foreach(source ${package_files})
    get_filename_component(name ${source} NAME)
    file(CREATE_LINK ${source} ${package_folder}/${name} SYMBOLIC)
  endforeach()
endif()
