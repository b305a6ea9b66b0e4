# `cmake --install`, and a Debian package by `cpack`. See docs/operations/install.md.
install(TARGETS reprise RUNTIME DESTINATION bin)
install(DIRECTORY docs/ DESTINATION share/doc/reprise OPTIONAL)
install(FILES LICENSE DESTINATION share/doc/reprise RENAME copyright)
install(FILES packaging/reprise-bwrap DESTINATION share/reprise)
install(FILES packaging/sysusers.conf DESTINATION lib/sysusers.d RENAME reprise.conf)

# Made while installing, when the prefix is known and the binary can say what its options are.
set(staged ${PROJECT_BINARY_DIR}/staged)
install(CODE "
  set(prefix \"\${CMAKE_INSTALL_PREFIX}\")
  string(REGEX REPLACE \"^.*/_CPack_Packages/.*/usr$\" /usr prefix \"\${prefix}\")
  configure_file(\"${PROJECT_SOURCE_DIR}/packaging/reprise.service.in\"
                 \"${staged}/reprise.service\" @ONLY)
  execute_process(COMMAND python3 \"${PROJECT_SOURCE_DIR}/packaging/manual.py\"
                          \"$<TARGET_FILE:reprise>\"
                  OUTPUT_FILE \"${staged}/reprise.1\" RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR \"cannot make the manual page: \${failed}\")
  endif()")
install(FILES ${staged}/reprise.service DESTINATION lib/systemd/system)
install(FILES ${staged}/reprise.1 DESTINATION share/man/man1)
# For the package alone: an installation under a prefix writes nothing outside it.
install(FILES packaging/config.json DESTINATION /etc/reprise COMPONENT system EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};reprise;Unspecified;/"
                                 "${PROJECT_BINARY_DIR};reprise;system;/")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ
                                                GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_PACKAGE_CONTACT "Reprise" CACHE STRING "The package's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "server that runs code-writing agents in a sandbox")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Every step is stored, so runs survive crashes, and replay without repeating a side effect.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The schema needs a newer SQLite than the symbols show, and libarchive is loaded when needed.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "adduser, bubblewrap (>= 0.5), ca-certificates, \
libarchive13 | libarchive13t64, libpq5, libsqlite3-0 (>= 3.37), python3, tzdata")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-pip)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA packaging/debian/*)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
