cmake_minimum_required(VERSION 3.20)
project(kvdecode LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels need GCC's or Clang's own driver. `pip install .` fetches one.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
if(WIN32)
  add_compile_definitions(MS_WIN64=) # Python 3.11's header defines it only for MSVC.
elseif(APPLE AND KVD_ZIG)
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared) # Zig's linker cannot make a bundle.
endif()

# Batch invariance needs every tile shape to round alike, so the compiler may not fuse by itself.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE -ffp-contract=off -Wall -Wextra -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
python_add_library(_core MODULE WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE pybind11::headers settings ${CMAKE_DL_LIBS})

# Most of a file's compile time goes into headers, so by default these are compiled as two units.
option(KVD_UNITY "Compile the sources in groups" ON)
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
set_target_properties(_core PROPERTIES UNITY_BUILD ${KVD_UNITY} UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
# The macros of windows.h would reach the other sources.
set_source_files_properties(csrc/base/platform.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# One kernel source, compiled per instruction set. These objects are linked last, and the portable
# one first among them, so that a shared inline function always resolves to a baseline copy.
add_library(kernels INTERFACE)
target_link_libraries(_core PRIVATE kernels)
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/simd/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE KVD_ISA=${isa}
                             KVD_VECTORS="kernels/simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_link_libraries(kernels INTERFACE $<TARGET_OBJECTS:kernels_${isa}>)
  target_compile_definitions(kernels INTERFACE KVD_HAS_${isa})
endfunction()

# Leaves a set out if the compiler is too old for it.
include(CheckCXXSourceCompiles)
set(KVD_SKIP_KERNELS "" CACHE STRING "Instruction sets to leave out of the build, with commas")
function(try_kernels isa)
  if(",${KVD_SKIP_KERNELS}," MATCHES ",${isa},")
    return()
  endif()
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  set(CMAKE_REQUIRED_INCLUDES ${CMAKE_CURRENT_SOURCE_DIR}/csrc)
  check_cxx_source_compiles(
    "#include \"kernels/simd/${isa}.h\"
     int main(int, char** text) {
       kvd::${isa}::ByteDot dot;
       dot.add(dot.load((const std::byte*)text), (const int8_t*)text);
       return sum_of(dot.total()) > 0;
     }"
    compiles_${isa})
  if(compiles_${isa})
    add_kernels(${isa} ${ARGN})
  endif()
endfunction()

# tests/kernels/run reads each set's flags from its line here.
add_kernels(portable)
include(CheckCXXSymbolExists) # The compiler is asked, since it may build for another machine.
check_cxx_symbol_exists(__x86_64__ "" is_x86)
if(is_x86)
  try_kernels(avx2 -mavx2 -mfma -mf16c -mprfchw)
  try_kernels(avx_vnni -mavx2 -mfma -mf16c -mprfchw -mavxvnni)
  try_kernels(avx512_vnni -mfma -mf16c -mprfchw -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
elseif(APPLE)
  try_kernels(neon_dot) # which all of Apple's Arm CPUs have
else()
  try_kernels(neon_dot -march=armv8.2-a+dotprod)
  if(compiles_neon_dot AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # Otherwise GCC moves a block's loads to its start, and then spills what they loaded.
    target_compile_options(kernels_neon_dot PRIVATE -fno-schedule-insns)
  endif()
endif()

# The program that compares each set with the portable one, for platforms other than this one.
option(KVD_CHECKS "Also build compare_kernels" OFF)
if(KVD_CHECKS)
  add_executable(compare_kernels tests/kernels/all.cpp)
  target_link_libraries(compare_kernels PRIVATE settings kernels ${CMAKE_DL_LIBS})
  target_link_options(compare_kernels PRIVATE -pthread)
endif()

add_custom_command(
  OUTPUT _stream.cpp
  DEPENDS kvdecode/text/_stream.pyx
  COMMAND Python::Interpreter -m cython --cplus -3 --module-name kvdecode.text._stream
          ${CMAKE_CURRENT_SOURCE_DIR}/kvdecode/text/_stream.pyx -o _stream.cpp
  VERBATIM)
python_add_library(_stream MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/_stream.cpp)

install(TARGETS _core DESTINATION kvdecode)
install(DIRECTORY csrc/cuda DESTINATION kvdecode/include) # NVRTC compiles these for the GPU at hand
install(TARGETS _stream DESTINATION kvdecode/text)
