# Compiles with the Clang of the `ziglang` package, which brings each system's headers and libc++.
# Windows builds use it, since MSVC cannot compile the kernels. On Linux, KVD_TARGET makes it a
# cross compiler: x86_64-windows-gnu or aarch64-macos.
set(KVD_TARGET x86_64-windows-gnu CACHE STRING "Zig's name for the system to build for")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES KVD_TARGET KVD_ZIG)

if(SKBUILD_SOABI MATCHES "win_arm64|win32")
  message(FATAL_ERROR "On Windows, kvdecode needs the x64 build of Python.")
elseif(KVD_TARGET MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL true) # A module needs none, but CMake insists on one.
elseif(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
endif()

# With a target named, Zig compiles for its baseline, and not for this machine's CPU.
find_program(KVD_ZIG python-zig REQUIRED)
set(CMAKE_CXX_COMPILER ${KVD_ZIG} c++ -target ${KVD_TARGET})
set(CMAKE_RC_COMPILER ${KVD_ZIG}) # likewise never run
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# Zig compiles libc++ anew, for a minute or two, for each set of flags that anything is linked with.
set(CMAKE_CXX_FLAGS_INIT "-O3 -g0")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_COMMAND> -E touch <TARGET>")
