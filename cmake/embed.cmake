# Makes a library that holds the files matching the given patterns; see base/embedded.h.
function(add_embedded name)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  set(blobs "")
  set(table "")
  foreach(file IN LISTS files)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${file})
    string(MAKE_C_IDENTIFIER "embedded_${path}" symbol)
    string(APPEND blobs
      "__asm__(\".pushsection .rodata\\n${symbol}: .incbin \\\"${file}\\\"\\n.byte 0\\n.popsection\");\n"
      "extern const char ${symbol}[] __attribute__((visibility(\"hidden\")));\n")
    string(APPEND table "    {\"${path}\", ${symbol}},\n")
  endforeach()
  set(source ${PROJECT_BINARY_DIR}/${name}.c)
  file(GENERATE OUTPUT ${source} CONTENT
    "#include \"base/embedded.h\"\n${blobs}const struct embedded embedded_files[] = {\n${table}    {0, 0},\n};\n")
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS "${files}")
  add_library(${name} STATIC ${source})
endfunction()
