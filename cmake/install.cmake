# What `cmake --install` and a wheel hold. Every path in the installed files is relative, so the tree may move.

if(SKBUILD)
  install(TARGETS tenon_python LIBRARY DESTINATION tenon)
  install(TARGETS tenon_command RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
  if(TARGET tenon_provider)
    install(TARGETS tenon_provider LIBRARY DESTINATION tenon)
  endif()
  return()
endif()

install(TARGETS tenon tenon_static EXPORT tenon_targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tenon_command)
install(DIRECTORY include/tenon TYPE INCLUDE)
if(TARGET tenon_provider)
  install(TARGETS tenon_provider LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

include(CMakePackageConfigHelpers)
set(cmake_package ${CMAKE_INSTALL_LIBDIR}/cmake/tenon)
write_basic_package_version_file(tenon-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT tenon_targets NAMESPACE tenon:: FILE tenon-targets.cmake DESTINATION ${cmake_package})
install(FILES cmake/tenon-config.cmake ${PROJECT_BINARY_DIR}/tenon-config-version.cmake
        DESTINATION ${cmake_package})

file(RELATIVE_PATH include_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tenon.pc.in tenon.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tenon.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
