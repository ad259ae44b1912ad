include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(warpmax SHARED arguments.cpp attention.cpp softmax.cpp token_sums.cpp)
target_link_libraries(warpmax PRIVATE warpmax_cuda)
target_include_directories(warpmax INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_options(warpmax PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(warpmax PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 INSTALL_RPATH_USE_LINK_PATH ON)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/warpmax")
install(TARGETS warpmax EXPORT warpmax)
install(FILES "${PROJECT_SOURCE_DIR}/include/warpmax/warpmax.h"
        DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/warpmax")
install(EXPORT warpmax NAMESPACE warpmax:: FILE warpmaxConfig.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(warpmaxConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/warpmaxConfigVersion.cmake" DESTINATION "${package_dir}")
