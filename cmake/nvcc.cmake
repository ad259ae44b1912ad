# Sets `result` to an nvcc that suits the kernels and PyTorch, or to nothing if there is no nvcc.
# If there are some and none suits, it stops and says why.
function(warpmax_find_nvcc result)
  _warpmax_nvcc_candidates(candidates)
  set(complaints "")
  foreach(nvcc IN LISTS candidates)
    _warpmax_nvcc_fault(fault "${nvcc}")
    if(NOT fault)
      set(${result} "${nvcc}" PARENT_SCOPE)
      return()
    endif()
    message(STATUS "warpmax: cannot use ${nvcc}, which ${fault}")
    string(APPEND complaints " ${nvcc} ${fault}.\n")
  endforeach()

  if(complaints)
    set(remedy "Set CUDA_HOME to a CUDA 13 toolkit.")
    if(TORCH_CUDA_VERSION MATCHES "^13\\.")
      string(APPEND remedy " Or get one with:\n"
             "   pip install 'cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]==${TORCH_CUDA_VERSION}.*'")
    elseif(TORCH_CUDA_VERSION)
      set(remedy "Install a PyTorch for CUDA 13; ${TORCH_VERSION} is for ${TORCH_CUDA_VERSION}.")
    endif()
    # CMake does not wrap lines that start with a space.
    message(FATAL_ERROR "${complaints} ${remedy}\n"
                        " For a CPU-only build, set CMAKE_ARGS=-DWARPMAX_CUDA=OFF.")
  endif()
  set(${result} "" PARENT_SCOPE)
endfunction()

# The one that the user named; or else the system's, then those from NVIDIA's PyPI packages.
function(_warpmax_nvcc_candidates result)
  string(REGEX REPLACE " +-.*" "" cudacxx "$ENV{CUDACXX}")  # it may carry options
  foreach(named IN ITEMS "${CMAKE_CUDA_COMPILER}" "${cudacxx}" "${WARPMAX_NVCC}")
    if(named)
      set(${result} "${named}" PARENT_SCOPE)
      return()
    endif()
  endforeach()

  set(folders "")
  foreach(toolkit IN ITEMS "$ENV{CUDA_HOME}" "$ENV{CUDA_PATH}")
    if(toolkit)
      list(APPEND folders "${toolkit}/bin")
    endif()
  endforeach()
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST path)
  list(APPEND folders ${path} /usr/local/cuda/bin)
  if(TORCH_ROOT)
    # In pip's isolated build, PyTorch's folder is not among the interpreter's.
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path[1:], sep=';')"
                    OUTPUT_VARIABLE sites OUTPUT_STRIP_TRAILING_WHITESPACE)
    cmake_path(GET TORCH_ROOT PARENT_PATH torch_site)
    foreach(site IN LISTS sites torch_site)
      list(APPEND folders "${site}/nvidia/cu13/bin")
    endforeach()
  endif()

  set(found "")
  foreach(folder IN LISTS folders)
    if(EXISTS "${folder}/nvcc")
      list(APPEND found "${folder}/nvcc")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES found)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Sets `result` to what is wrong with this nvcc, or to nothing.
function(_warpmax_nvcc_fault result nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "^[0-9]+" torch_major "${TORCH_CUDA_VERSION}")
  set(fault "")
  if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
    set(fault "does not answer --version as nvcc does")
  elseif(torch_major AND NOT CMAKE_MATCH_2 EQUAL torch_major)
    # Two major versions would mean two CUDA runtimes in one process.
    set(fault "is nvcc ${CMAKE_MATCH_1}, but PyTorch ${TORCH_VERSION} is for CUDA ${TORCH_CUDA_VERSION}")
  elseif(CMAKE_MATCH_2 LESS 13)
    set(fault "is nvcc ${CMAKE_MATCH_1}, but the kernels need 13")
  endif()
  set(${result} "${fault}" PARENT_SCOPE)
endfunction()
