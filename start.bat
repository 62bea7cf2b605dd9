@echo off
rem Sets up what is missing, then runs `impasto ARGS`. `start.bat test` runs the tests.
setlocal DisableDelayedExpansion
set "root=%~dp0"
set "bootstrap=%root%installers\bootstrap.py"

set "usable="
set "python=%IMPASTO_PYTHON%"
if defined python goto run
set "python=%root%.venv\Scripts\python.exe"
call :try
for %%P in (py.exe) do if not defined usable set "python=%%~$PATH:P"
call :try
for %%P in (python.exe) do if not defined usable set "python=%%~$PATH:P"
call :try
if defined usable goto run
call "%root%installers\fetch-python.bat"
if errorlevel 1 goto done

:run
"%python%" -I "%bootstrap%" %*

:done
set "status=%errorlevel%"
rem A double click passes no arguments, and its window would close on the error.
if not "%status%"=="0" if "%~1"=="" pause
exit /b %status%

:try
if defined usable exit /b
if not defined python exit /b
if not exist "%python%" exit /b
"%python%" -I "%bootstrap%" --can-start >nul 2>nul
if "%errorlevel%"=="0" set "usable=1"
exit /b
